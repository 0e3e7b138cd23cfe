# Eight engines and one drafter. First push the image, and make the key:
#   kubectl create secret generic ssd --from-literal=key="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata: {name: ssd-drafter}
spec:
  replicas: 1
  selector: {matchLabels: {app: ssd-drafter}}
  template:
    metadata: {labels: {app: ssd-drafter}}
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: drafter
          image: vllm-ssd
          command: [vllm-ssd, drafter, Qwen/Qwen3-0.6B, "--listen=tcp://0.0.0.0:7700"]
          env:
            - {name: VLLM_SSD_KEY, valueFrom: {secretKeyRef: {name: ssd, key: key}}}
          ports: [{containerPort: 7700}, {containerPort: 7701, name: http}]
          resources: {limits: {nvidia.com/gpu: 1}}
          startupProbe: {httpGet: {path: /health, port: http}, failureThreshold: 90}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /health, port: http}}
---
apiVersion: v1
kind: Service
metadata: {name: ssd-drafter}
spec:
  selector: {app: ssd-drafter}
  ports: [{port: 7700}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: engine}
spec:
  replicas: 8
  selector: {matchLabels: {app: engine}}
  template:
    metadata: {labels: {app: engine}}
    spec:
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm-ssd
          command: [vllm, serve, Qwen/Qwen3-32B, --max-model-len=16384]
          args:
            - --speculative-config
            - >-
              {"method": "ssd", "model": "Qwen/Qwen3-0.6B",
              "speculator_options": {"draft_device": "tcp://ssd-drafter:7700"}}
          env:
            - {name: VLLM_SSD_KEY, valueFrom: {secretKeyRef: {name: ssd, key: key}}}
          ports: [{containerPort: 8000, name: http}]
          resources: {limits: {nvidia.com/gpu: 1}}
          readinessProbe: {httpGet: {path: /health, port: http}}
---
apiVersion: v1
kind: Service
metadata: {name: engine}
spec:
  selector: {app: engine}
  ports: [{port: 8000}]
