#!/bin/sh
# Prints a folder whose bin/ has Kubernetes' programs, etcd and Helm.
exec "$(dirname "$0")/setup-conda.sh" kubernetes \
    kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd kubernetes-helm
