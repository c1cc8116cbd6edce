"""Released embedding models, against sentence-transformers."""

import pytest

import embedders

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "ibm-granite/granite-embedding-small-english-r2",
    "FacebookAI/xlm-roberta-base",
]
QUESTIONS = {"q": {"type": "noul", "instructions": "Is it late?"}}
MORE_TEXTS = [
    "मेरा कार्ड खो गया है",
    "บัตรของฉันหาย",
    "فقدت بطاقتي",
    "a" * 120,
    "x\u2028y\u0085z \u00ad      |||EMAIL_ADDRESS|||",
]


def largest_error(server, text, expected):
    reply = (
        server.post("/v1/features", json={"state": text, "questions": QUESTIONS}).raise_for_status().json()
    )
    return max(abs(got - want) for got, want in zip(reply["features"]["q"], expected, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_features_are_within_a_ten_thousandth_of_sentence_transformers(serve, name):
    model = embedders.load(name)
    expected = {text: model.encode(text).tolist() for text in embedders.TEXTS + MORE_TEXTS}
    long_text = embedders.LONG_TEXT * 3
    expected[long_text] = embedders.vector_in_windows(model, long_text)
    with serve(name) as server:
        errors = {text[:40]: largest_error(server, text, vector) for text, vector in expected.items()}
    print(f"largest difference from sentence-transformers: {max(errors.values()):.1e}")
    assert {text: error for text, error in errors.items() if error >= 1e-4} == {}


def test_minilm_routes_a_message_with_no_labels(serve):
    options = dict.fromkeys(["lost_card", "exchange_rate", "close_account"])
    request = {
        "state": "Someone stole my wallet!",
        "questions": {"q": {"type": "choice", "criteria": options}},
    }
    with serve(MODELS[0]) as server:
        answer = server.post("/v1/systemone", json=request).raise_for_status().json()["answers"]["q"]
    assert answer["choice"] == "lost_card"
