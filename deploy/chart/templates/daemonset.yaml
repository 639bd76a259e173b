apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enforcer.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "enforcer.labels" . | nindent 6 }}
  # The new daemon takes the listeners over from the old one, so both must run at once.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: 0
  template:
    metadata:
      labels: {{- include "enforcer.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      hostNetwork: true
      hostPID: true
      # The pods' resolver, so that provider names give the addresses that agents get.
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      # A call that begins late in the drain has the whole drain time too.
      terminationGracePeriodSeconds: {{ mul .Values.drainSeconds 2 | add 30 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if or .Values.tolerations .Values.startupTaint }}
      tolerations:
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- with .Values.startupTaint }}
        - key: {{ quote . }}
          operator: Exists
        {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: enforcer
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - daemon
            - --policy=/etc/enforcer/policy.yaml
            - --take-over
            - --drain={{ int .Values.drainSeconds }}s
            - --daemonset={{ .Release.Namespace }}/{{ .Release.Name }}
            - --log-level={{ .Values.logLevel }}
            {{- with .Values.startupTaint }}
            - --remove-taint={{ . }}
            {{- end }}
            {{- /* No `ports`: on the host's network one would keep the next daemon's pod off the node. */}}
            {{- if (.Values.metrics).enabled }}
            - --metrics={{ .Values.metrics.address }}:{{ int .Values.metrics.port }}
            {{- end }}
          env:
            - name: ENFORCER_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Not a flag, so that `kubectl exec ... enforcer ca` has it too.
            - name: ENFORCER_CA_DIR
              value: /etc/enforcer-signer
          securityContext:
            # This also gives it the host's cgroup namespace.
            privileged: true
            readOnlyRootFilesystem: true
          startupProbe:
            exec:
              command: [enforcer, status, --probe, live]
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 150
          readinessProbe:
            exec:
              command: [enforcer, status, --probe, ready]
            periodSeconds: 10
            timeoutSeconds: 15
          # A restart cuts metered streams, and mends neither a bad policy nor an absent API server.
          livenessProbe:
            exec:
              command: [enforcer, status, --probe, live]
            periodSeconds: 30
            timeoutSeconds: 15
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: policy, mountPath: /etc/enforcer, readOnly: true}
            - {name: ca, mountPath: /etc/enforcer-signer, readOnly: true}
            {{- if include "enforcer.storeSecret" . }}
            - {name: store, mountPath: /etc/enforcer-store, readOnly: true}
            {{- end }}
            {{- if (.Values.alerts).existingSecret }}
            - {name: alerts, mountPath: /etc/enforcer-alerts, readOnly: true}
            {{- end }}
            - {name: state, mountPath: /var/lib/enforcer}
            - {name: run, mountPath: /run/enforcer}
            - {name: tmp, mountPath: /tmp}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            # A BPF filesystem that the daemon mounts must outlive its container.
            - {name: pins, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
      volumes:
        - name: policy
          configMap:
            name: {{ .Values.existingConfigMap | default (printf "%s-policy" .Release.Name) }}
        # Only metered pods need it.
        - name: ca
          secret:
            secretName: {{ include "enforcer.secret" . }}
            optional: true
            defaultMode: 256 # 0400
        {{- with include "enforcer.storeSecret" . }}
        - name: store
          secret: {secretName: {{ . }}, defaultMode: 256}
        {{- end }}
        {{- with (.Values.alerts).existingSecret }}
        - name: alerts
          secret: {secretName: {{ . }}, defaultMode: 256}
        {{- end }}
        - name: state
          hostPath: {path: /var/lib/enforcer, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/enforcer, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: pins
          hostPath: {path: /sys/fs/bpf, type: Directory}
