{{/* The server's variables: the settings, what the other values imply, the database, and `env`. */}}
{{- define "gnnserve.environment" -}}
{{- range list "database" "read-token" "write-token" "port" "metrics-port" "state-dir" }}
  {{- if hasKey $.Values.settings . }}
    {{- fail (printf "settings.%s is set by the chart, which takes secrets by name: see values.yaml" .) }}
  {{- end }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
  {{- fail "tls.mutual needs tls.secret" }}
{{- end }}

{{- $settings := dict }}
{{- /* Without a database, a state folder would give each replica a log and a graph of its own. */}}
{{- if .Values.database.secret }}{{ $_ := set $settings "state-dir" "/state/replica" }}{{ end }}
{{- if .Values.gpu.enabled }}{{ $_ := set $settings "device" "cuda" }}{{ end }}
{{- if .Values.tls.secret }}
  {{- $_ := merge $settings (dict "tls-cert" "/tls/tls.crt" "tls-key" "/tls/tls.key") }}
{{- end }}
{{- if .Values.tls.mutual }}{{ $_ := set $settings "tls-client-ca" "/tls/ca.crt" }}{{ end }}
{{- range $flag, $key := dict "read-token-file" .Values.tokens.readKey "write-token-file" .Values.tokens.writeKey }}
  {{- if and $.Values.tokens.secret $key }}{{ $_ := set $settings $flag (print "/tokens/" $key) }}{{ end }}
{{- end }}

{{- range $flag, $value := mergeOverwrite $settings .Values.settings }}
- name: GNNSERVE_{{ $flag | replace "-" "_" | upper }}
  {{- /* As JSON, or a million would be spelled 1e+06. */}}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- with .Values.database.secret }}
- name: GNNSERVE_DATABASE
  valueFrom:
    secretKeyRef:
      name: {{ quote . }}
      key: {{ quote $.Values.database.key }}
{{- end }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}
