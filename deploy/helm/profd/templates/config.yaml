apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "profd.metadata" . | nindent 2 }}
data:
  profd.toml: {{ .Values.config | quote }}
