apiVersion: v1
kind: Service
metadata:
  name: learner
spec:
  selector: { app: asyncrl, role: learner }
  publishNotReadyAddresses: true  # workers load their model while the learner loads its own
  ports:
    - { name: workers, port: 5555 }
    - { name: metrics, port: 9400 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: learner
spec:
  serviceName: learner
  replicas: 1
  selector:
    matchLabels: { app: asyncrl, role: learner }
  template:
    metadata:
      labels: { app: asyncrl, role: learner }
    spec:
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: learner
          image: asyncrl
          args:
            - learner
            - /config/config.toml
            - --json-logs
            - run_dir=/runs/main
            - learner.key=/keys/learner.key
            - learner.listen=tcp://0.0.0.0:5555
            - learner.metrics_host=0.0.0.0
            - learner.metrics_port=9400
          envFrom:
            - secretRef: { name: asyncrl-environment, optional: true }  # such as HF_TOKEN
          env:
            - { name: HF_HOME, value: /runs/cache }
          ports:
            - { name: workers, containerPort: 5555 }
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
            - { name: runs, mountPath: /runs }
            - { name: config, mountPath: /config }
            - { name: key, mountPath: /keys }
      volumes:
        - { name: config, configMap: { name: asyncrl-config } }
        - { name: key, secret: { secretName: asyncrl-learner-key, defaultMode: 0440 } }
  volumeClaimTemplates:
    - metadata:
        name: runs
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
