#!/usr/bin/env python3
"""The `laya` package on the CPU behind `/v1/systemone`, as a peer to measure against."""

import argparse

import laya
import torch

from peer_server import serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    agent = laya.load(args.folder, device="cpu")
    serve(lambda request: agent.system_one(request["state"], request["questions"]), args.port)


if __name__ == "__main__":
    main()
