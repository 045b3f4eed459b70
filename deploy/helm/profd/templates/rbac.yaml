# The daemon never calls the API server, so its account has no rights and no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "profd.metadata" . | nindent 2 }}
automountServiceAccountToken: false
---
# What it takes to record. A shell in the daemon's pod amounts to root on its node.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "profd.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "profd.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ .Release.Name | quote }}
subjects:
  {{- toYaml .Values.recorders | nindent 2 }}
