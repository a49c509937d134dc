apiVersion: apps/v1
kind: Deployment
metadata:
  name: model-server
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: tensorflow/serving:2.20.0-gpu
          resources:
            requests: {memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
