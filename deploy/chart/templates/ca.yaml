{{- if not .Values.ca.existingSecret -}}
{{- $name := include "enforcer.secret" . -}}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enforcer.labels" . | nindent 4 }}
data:
  {{- /* Running pods trust the CA that is there, so an upgrade keeps it. */}}
  {{- with lookup "v1" "Secret" .Release.Namespace $name }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $ca := genCA "enforcer cluster CA" 3650 }}
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
  {{- end }}
{{- end }}
