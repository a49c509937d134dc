# Every replica reads this volume, and the job that exports writes to its folder `model`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
