{{- define "tollgate.labels" -}}
app.kubernetes.io/name: tollgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tollgate.defaults" -}}
[proxy]
listen = "0.0.0.0:8899"
public_url = "http://{{ required "service.clusterIP is required" .Values.service.clusterIP }}:8899"
# The network policy says who may connect.
allow_plaintext = true

[admin]
listen = "0.0.0.0:8900"
tls = { cert_file = "tls.crt", key_file = "tls.key" }

[store]
url = { env = "DATABASE_URL" }
key = { env = "TOLLGATE_STORE_KEY" }
{{- end }}

{{/* The user's config over the defaults. A key of the user's replaces the default whole. */}}
{{- define "tollgate.config" -}}
{{- $config := fromToml .Values.config }}
{{- with $config.Error }}{{ fail (print "config is not TOML: " .) }}{{ end }}
{{- range $name, $section := include "tollgate.defaults" . | fromToml }}
  {{- range $key, $value := get $config $name | default dict }}{{ $_ := set $section $key $value }}{{ end }}
  {{- $_ := set $config $name $section }}
{{- end }}
{{- if and $config.proxy.tls (hasPrefix "http:" $config.proxy.public_url) }}
  {{- fail "with proxy.tls, set proxy.public_url to an https URL that the certificate names" }}
{{- end }}
{{- toToml $config }}
{{- end }}
