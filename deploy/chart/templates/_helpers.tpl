{{- define "enforcer.labels" -}}
app.kubernetes.io/name: enforcer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "enforcer.secret" -}}
{{ .Values.ca.existingSecret | default (printf "%s-ca" .Release.Name) }}
{{- end }}
