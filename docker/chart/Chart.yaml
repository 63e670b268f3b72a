apiVersion: v2
name: veilmul
description: A server for private, verified linear algebra
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # for gRPC probes
