# Updates the firmware of every Flex 170. One node goes first, and the rest follow once holdAfterCanary is false.
apiVersion: gpuyard.dev/v1alpha1
kind: GPUFirmwareUpdate
metadata:
  name: flex
spec:
  pciDeviceID: "0x56c0"
  updateMethod: canary
  holdAfterCanary: true
  updaterImage: registry.example/xpu-smi:1.3
  content:
    containerImage: registry.example/flex-firmware:2.2353
    files: [{type: GFX, filename: gfx.bin}]
