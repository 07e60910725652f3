# Secrets are given by name, and no value here holds one. docs/replicas.md has the rest.

replicas: 2

image:
  repository: gnnserve # build it from the Dockerfile, and push it to a registry of your own
  tag: "" # default: the chart's appVersion with -cpu, or with -cuda if gpu.enabled
  pullPolicy: IfNotPresent
  pullSecrets: [] # their names

# Every replica mounts it read-only. User 10001 must be able to read it.
bundle:
  claim: gnnserve-bundle # a PersistentVolumeClaim that several nodes can mount
  volume: {} # or any other source, such as {nfs: ...}, or {emptyDir: {}} for initContainers to fill
  path: model.bundle # within the volume. Change it to roll out another model

# A Secret that holds the postgresql:// URL. Without one, the graph is read-only.
database:
  secret: ""
  key: url

# A Secret that holds tokens, one on each line of a key. Leave a key empty to go without that token.
tokens:
  secret: ""
  readKey: ""
  writeKey: write

# A kubernetes.io/tls Secret. With mutual, clients need a certificate that its ca.crt has signed.
tls:
  secret: ""
  mutual: false

gpu:
  enabled: false
  resource: nvidia.com/gpu

# A replica's checkpoint and snapshots, if there is a database. Without a size they go with the pod.
state:
  size: ""
  storageClass: ""

# Flags of `gnnserve serve`, without their dashes.
settings:
  max-connection-seconds: 30 # after which a client looks in DNS again

# How long a replica may take to load, warm up and catch up, before it is started again.
warmUpMinutes: 30
# A pod that is told to stop leaves DNS at once, and serves on for this long. That outlasts a cached
# DNS answer (30 s) and a connection, so in a rollout clients find each new pod before the next goes.
minReadySeconds: 70

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# It needs the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# As in a pod's spec. docs/capacity.md says how much memory to ask for.
resources: {}
env: [] # more variables for the server, such as {name: OMP_NUM_THREADS, value: "4"}
runtimeClassName: "" # such as nvidia, where that is not the nodes' default runtime
initContainers: [] # which may mount the volume `bundle`
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {} # default: on different nodes, where there are enough
