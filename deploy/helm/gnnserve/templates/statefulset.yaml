{{- $variant := ternary "cuda" "cpu" .Values.gpu.enabled }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
  {{- $_ := merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
{{- $claimsState := and .Values.database.secret .Values.state.size }}
{{- $graceSeconds := get .Values.settings "shutdown-grace-seconds" | default 20 }}
{{- $tokenKeys := list }}
{{- if .Values.tokens.secret }}
  {{- $tokenKeys = list .Values.tokens.readKey .Values.tokens.writeKey | compact | uniq }}
{{- end }}
# Not a Deployment, so that a replica has a name to ask for a snapshot by, and a volume of its own.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "gnnserve.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "gnnserve.name" . }}
  podManagementPolicy: Parallel # they warm up together, and are still replaced one at a time
  selector:
    matchLabels: {{- include "gnnserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gnnserve.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      enableServiceLinks: false # or a service called gnnserve would set GNNSERVE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ addf .Values.minReadySeconds $graceSeconds 10 | ceil | int }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gnnserve
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion $variant) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, {{ printf "/bundle/%s" .Values.bundle.path | quote }}]
          {{- with include "gnnserve.environment" . | trim }}
          env: {{- nindent 12 . }}
          {{- end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9551 }
          # Over HTTP, as the kubelet's gRPC probe cannot pass TLS. A lost database fails none.
          startupProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: {{ mul .Values.warmUpMinutes 12 }}
          readinessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 8
          {{- with .Values.minReadySeconds }}
          # This is a rollout's pause. Kubernetes ignores spec.minReadySeconds for parallel pods.
          lifecycle:
            preStop:
              exec: { command: [sleep, {{ int . | quote }}] }
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: bundle, mountPath: /bundle, readOnly: true }
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.tls.secret }}
            - { name: tls, mountPath: /tls, readOnly: true }
            {{- end }}
            {{- if $tokenKeys }}
            - { name: tokens, mountPath: /tokens, readOnly: true }
            {{- end }}
      volumes:
        - name: bundle
          {{- $claim := dict "claimName" .Values.bundle.claim "readOnly" true }}
          {{- .Values.bundle.volume | default (dict "persistentVolumeClaim" $claim) | toYaml | nindent 10 }}
        - { name: tmp, emptyDir: {} }
        {{- if not $claimsState }}
        - { name: state, emptyDir: {} }
        {{- end }}
        {{- with .Values.tls.secret }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- if $tokenKeys }}
        # Tokens are files and not variables, so that a reload sees the Secret's new contents.
        - name: tokens
          secret:
            secretName: {{ quote .Values.tokens.secret }}
            items:
              {{- range $tokenKeys }}
              - { key: {{ quote . }}, path: {{ quote . }} }
              {{- end }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := pick .Values "initContainers" "runtimeClassName" "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "gnnserve.selector" . | nindent 20 }}
      {{- end }}
  {{- if $claimsState }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.state.size }}
  {{- end }}
