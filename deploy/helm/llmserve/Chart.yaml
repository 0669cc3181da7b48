apiVersion: v2
name: llmserve
description: OpenAI-compatible frontends in front of a pool of Triton replicas
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0" # preStop's sleep action needs this version.
