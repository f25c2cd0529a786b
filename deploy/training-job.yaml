# GPT pretraining with --sdc on three nodes of eight GPUs, on mock data. Fill in the words in capitals.
# After a verdict all pods end, and the Job starts them again. A node that is cordoned by then is left out.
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
  template:
    spec:
      subdomain: gpt
      # A container that restarted in place would stay on the bad node.
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: train
          image: IMAGE # with Megatron-LM and megatron-sdc
          workingDir: /workspace/Megatron-LM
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
          persistentVolumeClaim: {claimName: SHARED_CLAIM}
        - name: shm
          emptyDir: {medium: Memory}
