"""Lists the routes for rerankers and classifiers, whose errors have OpenAI's shape."""

from llmserve.api.http_protocol import HttpProtocol
from llmserve.api.inference import InferenceRoute
from llmserve.api.openai.errors import error_body
from llmserve.api.scoring.classify import ClassifyBody, classify
from llmserve.api.scoring.rerank import RerankBody, rerank
from llmserve.api.scoring.score import ScoreBody, score_pairs

SCORING = HttpProtocol(
    prefix="/v2/rerank/",  # The rest of /v2 is KServe's, and the other paths fall to OpenAI's.
    error_body=error_body,
    routes=(
        InferenceRoute("/v1/rerank", "rerank", RerankBody, rerank),
        InferenceRoute("/v2/rerank", "rerank", RerankBody, rerank),
        InferenceRoute("/rerank", "rerank", RerankBody, rerank),
        InferenceRoute("/v1/score", "score", ScoreBody, score_pairs),
        InferenceRoute("/score", "score", ScoreBody, score_pairs),
        InferenceRoute("/classify", "classify", ClassifyBody, classify),
    ),
)
