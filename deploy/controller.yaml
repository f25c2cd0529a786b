# The controller, as a dry run. Apply rbac.yaml first, and fill in the words in capitals.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: controller-state
  namespace: megatron-sdc
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: BLOCK_STORAGE_CLASS # EKS has no default one
  resources:
    requests:
      storage: 1Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
  namespace: megatron-sdc
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: megatron-sdc-controller
  template:
    metadata:
      labels:
        app: megatron-sdc-controller
    spec:
      serviceAccountName: megatron-sdc-controller
      # Keep it off the nodes that it may replace.
      nodeSelector:
        node.kubernetes.io/instance-type: CPU_INSTANCE_TYPE
      containers:
        - name: controller
          image: IMAGE # with megatron-sdc[aws,kubernetes]
          command: [megatron-sdc]
          args:
            - controller
            - /shared/runs/*/sdc
            - --state=/state/controller
            - --scheduler=kubernetes
            - --hyperpod=arn:aws:sagemaker:REGION:ACCOUNT:cluster/CLUSTER_ID
            - --watch
            # - --apply
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: shared, mountPath: /shared, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - name: shared
          # A claim in this namespace, on the file system that the jobs write to.
          persistentVolumeClaim: {claimName: SHARED_CLAIM, readOnly: true}
        - name: state
          persistentVolumeClaim: {claimName: controller-state}
