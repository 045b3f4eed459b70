image:
  # No image is published: build one, push it, and name it here.
  repository: localhost/profd
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The text of profd.toml. A change restarts the daemons.
config: ""

# Health checks and metrics, on the node's own network. Give "[::]" where nodes have only IPv6.
http:
  address: 0.0.0.0
  port: 7464

# On each node: lib/ for the injection library, and state/ for detached sessions.
# It must be writable, and not mounted noexec.
hostDirectory: /var/lib/profd-kubernetes

# Pods with the label profd/inject=true get the injection library.
injection:
  enabled: true
  # The Pod Security level of a namespace that has no label for it. Only `privileged` allows the
  # library's volume, so pods are left alone at the others. Set this if your cluster has another default.
  defaultPodSecurity: privileged
  # Leave out namespaces where anything else forbids hostPath volumes.
  namespaceSelector: {}

# RBAC subjects who may record. That makes them root on every node that runs the daemon.
recorders: []

# These also cover the profctl that `kubectl exec` starts. A CPU limit would lose samples.
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 1Gi

nodeSelector:
  kubernetes.io/os: linux
  kubernetes.io/arch: amd64
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
affinity: {}
priorityClassName: ""

# For the certificates that the config names.
extraVolumes: []
extraVolumeMounts: []

# For `helm template`. `helm install` needs the namespace beforehand.
createNamespace: false
