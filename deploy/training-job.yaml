# GPT pretraining with --sdc on three nodes of eight GPUs, on mock data. Fill in the words in capitals.
# After a verdict all pods end, and the Job starts them again. A node that is cordoned by then is left out.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared
spec:
  accessModes: [ReadWriteMany]
  storageClassName: SHARED_STORAGE_CLASS # such as that of FSx for Lustre
  resources:
    requests:
      storage: 1200Gi
---
apiVersion: v1
kind: Service
metadata:
  name: gpt
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: gpt
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A stop fails all three pods, so this allows two restarts.
  backoffLimit: 6
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # No restart cures this verdict, or this mistake in the set-up.
      - action: FailJob
        onExitCodes: {containerName: train, operator: In, values: [2, 86]}
      # A pod was told to end, and training has saved.
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
  template:
    spec:
      # This is the time for the rest of a step and for a save.
      terminationGracePeriodSeconds: 600
      subdomain: gpt
      # A container that restarted in place would stay on the bad node.
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: train
          image: IMAGE # from Dockerfile
          workingDir: MEGATRON_LM_FOLDER
          env:
            # Without this, a verdict names the pod, and the controller refuses it.
            - name: K8S_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          command:
            - megatron-sdc
            - supervise-pod
            - --dir=/shared/runs/gpt/sdc
            - --checkpoints=/shared/runs/gpt/checkpoints
            - --
            - torchrun
            - --nnodes=3
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=gpt-0.gpt
            - --master-port=29500
            - -m
            - megatron_sdc
            - run
            - pretrain_gpt.py
          args:
            - --sdc
            - --sdc-dir=/shared/runs/gpt/sdc
            - --save=/shared/runs/gpt/checkpoints
            - --load=/shared/runs/gpt/checkpoints
            - --save-interval=200
            - --num-layers=24
            - --hidden-size=2048
            - --num-attention-heads=16
            - --seq-length=2048
            - --max-position-embeddings=2048
            - --micro-batch-size=2
            - --global-batch-size=192
            - --train-iters=1000
            - --eval-iters=0
            - --eval-interval=1000
            - --lr=1e-4
            - --bf16
            - --mock-data
            - --tokenizer-type=NullTokenizer
            - --vocab-size=32000
          resources:
            limits:
              nvidia.com/gpu: "8"
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        - name: shm
          emptyDir: {medium: Memory}
