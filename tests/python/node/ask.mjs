// Sends the request on stdin through the official SDK, set up by TYPESAFE_BASE_URL and TYPESAFE_API_KEY alone.
import { json } from "node:stream/consumers";
import { TypeSafeClient } from "@typesafe-ai/sdk";

if (!process.env.TYPESAFE_BASE_URL) throw new Error("without TYPESAFE_BASE_URL the SDK calls the hosted service");
const { answers } = await new TypeSafeClient().systemOne(await json(process.stdin));
console.log(JSON.stringify(answers));
