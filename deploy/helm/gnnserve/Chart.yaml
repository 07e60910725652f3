apiVersion: v2
name: gnnserve
description: Replicas of gnnserve, which serves a PyTorch Geometric model and its graph over gRPC
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
