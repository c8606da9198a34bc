apiVersion: apps/v1
kind: Deployment
metadata:
  name: workers
spec:
  selector:
    matchLabels: { app: asyncrl, role: worker }
  template:
    metadata:
      labels: { app: asyncrl, role: worker }
    spec:
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: asyncrl
          args:
            - rollout
            - --learner=tcp://learner:5555
            - --key=/keys/worker.key
            - --json-logs
            - rollout.metrics_host=0.0.0.0
            - rollout.metrics_port=9400
            - rollout.metrics_address=$(POD_IP):9400
          envFrom:
            - secretRef: { name: asyncrl-environment, optional: true }  # such as HF_TOKEN
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
          ports:
            - { name: metrics, containerPort: 9400 }
          resources:
            requests: { cpu: "4", memory: 32Gi }
            limits: { nvidia.com/gpu: "1" }
          securityContext: { allowPrivilegeEscalation: false }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 10
            failureThreshold: 360  # an hour, for the model's download
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10  # so that the alert comes first
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 10
          volumeMounts:
            - { name: config, mountPath: /config }
            - { name: key, mountPath: /keys }
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: config, configMap: { name: asyncrl-config } }
        - { name: key, secret: { secretName: asyncrl-worker-key, defaultMode: 0440 } }
        - { name: cache, emptyDir: {} }  # a shared volume would spare each new worker the download
        - { name: shared-memory, emptyDir: { medium: Memory } }
---
# As many replicas as the learner wants: more only while it starves and the workers are full.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: workers
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: workers }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: asyncrl_workers_wanted
          selector:
            matchLabels: { run: main }
        target: { type: AverageValue, averageValue: "1" }
  behavior:
    scaleUp: { stabilizationWindowSeconds: 300 }
    scaleDown: { stabilizationWindowSeconds: 1200 }  # longer than a worker takes to start
