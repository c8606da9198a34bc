# Only workers reach the learner's port, and only the namespace "monitoring" any metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: asyncrl
spec:
  podSelector:
    matchLabels: { app: asyncrl }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: asyncrl, role: worker }
      ports: [{ port: 5555 }]
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 9400 }]
