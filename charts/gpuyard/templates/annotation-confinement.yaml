# NVIDIA's NVSentinel reads this annotation to choose which pods to drain from a faulty GPU,
# so a pod's owner may not edit it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-devices-annotation
spec:
  # An error in this policy must not block the updates of every pod in the cluster.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  matchConditions:
    - name: annotation-changes
      expression: >-
        object.metadata.?annotations[?'dgxc.nvidia.com/devices'].orValue('') !=
        oldObject.metadata.?annotations[?'dgxc.nvidia.com/devices'].orValue('')
  validations:
    # This rejects tenants, who may create pods but cannot patch them cluster-wide.
    # The agent and NVSentinel's own collector may create no pod.
    - expression: >-
        authorizer.group('').resource('pods').check('patch').allowed() ||
        !authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: the annotation dgxc.nvidia.com/devices says which GPUs the pod has, and only its node's agent sets it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-devices-annotation
spec:
  policyName: gpuyard-devices-annotation
  validationActions: [Deny]
