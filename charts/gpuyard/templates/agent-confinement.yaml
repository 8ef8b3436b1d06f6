# RBAC cannot say "only on your own node". A token that is bound to a pod or a Node carries the node's name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: is-the-agent
      # In any namespace: with a wrong one, the policy would match nothing and say nothing.
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:gpuyard-agent$')
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: target
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: isSlice
      expression: request.resource.resource == 'resourceslices'
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token must be bound to its pod or to its Node
    # A slice in another node's pool, at a higher generation, would hide that node's GPUs.
    - expression: >-
        !variables.isSlice || (
          variables.target.spec.?nodeName.orValue('') == variables.node &&
          (request.operation == 'DELETE' || variables.target.spec.pool.name == variables.node) &&
          variables.target.spec.driver in ['gpu.nvidia.com', 'gpu.intel.com'])
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the GPU slices of that node'"
    - expression: >-
        variables.isSlice || (
          variables.target.involvedObject.?kind.orValue('') == 'Node' &&
          variables.target.involvedObject.?name.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only Events about that node'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-agent
spec:
  policyName: gpuyard-agent
  validationActions: [Deny]
