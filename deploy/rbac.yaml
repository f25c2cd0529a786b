# The controller's rights. It has a namespace of its own, so that no training pod can use its account.
apiVersion: v1
kind: Namespace
metadata:
  name: megatron-sdc
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: megatron-sdc-controller
  namespace: megatron-sdc
  annotations:
    # For --hyperpod: a role that has iam-policy.json. Otherwise leave this out.
    eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/ROLE
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: megatron-sdc-controller
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: megatron-sdc-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: megatron-sdc-controller
subjects:
  - kind: ServiceAccount
    name: megatron-sdc-controller
    namespace: megatron-sdc
