"""Serves rerankers and classifiers, at the routes of Cohere, Jina and vLLM."""
