# asyncrl keygen ops/kubernetes/keys && kubectl apply -k ops/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [learner.yaml, workers.yaml, network-policy.yaml]
images:
  - { name: asyncrl, newName: asyncrl, newTag: latest }  # where you pushed yours
configMapGenerator:
  - { name: asyncrl-config, files: [config.toml] }  # and any file.py that it names
secretGenerator:
  - { name: asyncrl-learner-key, files: [keys/learner.key] }
  - { name: asyncrl-worker-key, files: [keys/worker.key] }
