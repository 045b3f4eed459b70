apiVersion: v1
# The config can hold a token for OTLP.
kind: Secret
metadata:
  {{- include "profd.metadata" . | nindent 2 }}
stringData:
  profd.toml: {{ .Values.config | quote }}
