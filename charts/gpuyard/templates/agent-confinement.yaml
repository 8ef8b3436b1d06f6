# Lets an agent write only the objects of its own node, which RBAC cannot express.
# A token that is bound to a pod or a Node carries the node's name.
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
      - apiGroups: [gpuyard.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [physicalgpus, physicalgpus/status]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  matchConditions:
    - name: is-the-agent
      # This matches any namespace. If it named a wrong one, the policy would silently match nothing.
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:gpuyard-agent$')
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: target
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: resource
      expression: request.resource.resource
    - name: isAboutPod
      expression: variables.resource == 'events' && variables.target.involvedObject.?kind.orValue('') == 'Pod'
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token must be bound to its pod or to its Node
    # A slice in another node's pool, at a higher generation, would hide that node's GPUs.
    - expression: >-
        variables.resource != 'resourceslices' || (
          variables.target.spec.?nodeName.orValue('') == variables.node &&
          (request.operation == 'DELETE' || variables.target.spec.pool.name == variables.node) &&
          variables.target.spec.driver in {{ (.Files.Get "vendors.yaml" | fromYaml).drivers | toJson }})
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the GPU slices of that node'"
    - expression: >-
        variables.resource != 'events' || variables.isAboutPod || (
          request.namespace == 'kube-system' &&
          variables.target.involvedObject.?kind.orValue('') == 'Node' &&
          variables.target.involvedObject.?name.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only Events about that node'"
    # A policy cannot look up a pod's node. So the Event must name its own, which a reader can compare.
    - expression: >-
        !variables.isAboutPod || (
          variables.target.involvedObject.?namespace.orValue('') == request.namespace &&
          variables.target.?type.orValue('') == 'Warning' &&
          variables.target.?reason.orValue('') in
            ['GPUFault', 'GPUTransientError', 'GPUApplicationError', 'GPUUnattributedError'] &&
          variables.target.?source.?component.orValue('') == 'gpuyard-agent' &&
          variables.target.?source.?host.orValue('') == variables.node &&
          variables.target.?reportingComponent.orValue('') == 'gpuyard-agent' &&
          variables.target.?reportingInstance.orValue('') ==
            (size(variables.node) > 128 ? variables.node.substring(0, 128) : variables.node))
      reason: Forbidden
      messageExpression: >-
        'the agent on ' + variables.node + ' may write only its own Warnings about GPUs on a pod'
    # A very long node name is cut short in the name of a PhysicalGPU.
    - expression: >-
        variables.resource != 'physicalgpus' || [object, oldObject].all(gpu, gpu == null || (
          gpu.metadata.?annotations[?'gpuyard.dev/node'].orValue('') == variables.node &&
          gpu.?status.?nodeInfo.?nodeName.orValue(variables.node) == variables.node &&
          (size(variables.node) > 230 ? gpu.metadata.name.startsWith(variables.node.substring(0, 190)) :
            gpu.metadata.name.startsWith(variables.node + '-') &&
            gpu.metadata.name.substring(size(variables.node)).matches('^-[0-9a-f]{4,8}(-[0-9a-f]{2}){2}-[0-7]$'))))
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the PhysicalGPUs of that node'"
    - expression: >-
        variables.resource != 'pods' || (
          oldObject.spec.?nodeName.orValue('') == variables.node &&
          object.spec == oldObject.spec &&
          object.metadata.?labels == oldObject.metadata.?labels &&
          object.metadata.?finalizers == oldObject.metadata.?finalizers &&
          object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
          object.metadata.?generateName == oldObject.metadata.?generateName &&
          [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
            key == 'dgxc.nvidia.com/devices' ||
            object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])))
      reason: Forbidden
      messageExpression: >-
        'the agent on ' + variables.node + ' may write only dgxc.nvidia.com/devices, on the pods of that node'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-agent
spec:
  policyName: gpuyard-agent
  validationActions: [Deny]
