# training-job.yaml's training under Kubeflow Trainer 2, with the same claim. Fill in the words in capitals.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: megatron-sdc
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 3
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 10
        rules:
          - name: incurable
            action: FailJobSet
            onJobFailureReasons: [PodFailurePolicy]
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              podReplacementPolicy: Failed
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [2, 86]}
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [75]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 600
                  automountServiceAccountToken: false
                  containers:
                    - name: node
                      image: IMAGE # from Dockerfile
                      workingDir: MEGATRON_LM_FOLDER
                      env:
                        - name: K8S_NODE_NAME
                          valueFrom:
                            fieldRef: {fieldPath: spec.nodeName}
                      volumeMounts:
                        - {name: shared, mountPath: /shared}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: shared
                      persistentVolumeClaim: {claimName: shared}
                    - name: shm
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: gpt
spec:
  runtimeRef: {kind: TrainingRuntime, name: megatron-sdc}
  trainer:
    resourcesPerNode:
      limits:
        nvidia.com/gpu: "8"
    # Kubeflow gives torchrun its nodes and its rendezvous, in variables.
    command:
      - megatron-sdc
      - supervise-pod
      - --dir=/shared/runs/gpt/sdc
      - --checkpoints=/shared/runs/gpt/checkpoints
      - --
      - torchrun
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
      - YOUR_RECIPES_ARGUMENTS
