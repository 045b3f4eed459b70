apiVersion: v2
name: profd
description: A profiler for machine-learning jobs, on every node
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
