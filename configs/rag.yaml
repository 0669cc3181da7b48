# Serves all that a RAG application calls: a chat model, an embedding model and a reranker.
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: chat
    max_model_len: 4096
  - model: sentence-transformers/all-MiniLM-L6-v2
    served_model_name: embed
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served_model_name: rerank
