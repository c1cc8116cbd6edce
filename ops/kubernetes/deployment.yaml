# One pod for each GPU. The autoscaler owns the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gavel
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gavel}
  strategy:
    # A surge pod would wait for ever in a cluster with no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 10
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels: {app.kubernetes.io/name: gavel}
    spec:
      # A service named `gavel` would otherwise set GAVEL_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before stopping, then --request-timeout.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gavel}
      containers:
        - name: gavel
          image: gavel
          env:
            - {name: GAVEL_DEVICE, value: cuda}
            - {name: GAVEL_API_KEY_FILE, value: /etc/gavel/keys}
            - {name: GAVEL_LOG_FORMAT, value: json}
          ports:
            - {name: http, containerPort: 8080}
          # The port opens before the model loads, and the front exits if a start fails: no startup probe is needed.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            # Proxies learn that a pod is leaving a little after the pod does.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "2", memory: 12Gi}
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/gavel, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: keys
          secret: {secretName: gavel-keys}
        - name: cache
          emptyDir: {}
