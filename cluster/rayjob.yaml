# Train on Kubernetes with KubeRay: an on-demand head, and spot workers that scale up from zero.
#
#   docker build --file cluster/Dockerfile --tag REGISTRY/ray-bpe:0.2.0 .   # then push it
#   kubectl create configmap ray-bpe-settings --from-file=settings.yaml=configs/s3-parquet-1tb.yaml
#   kubectl create secret generic ray-bpe-storage --from-env-file=storage.env
#   kubectl apply --filename cluster/rayjob.yaml
#
# Replace the image. The node labels are Karpenter's: on GKE, select spot nodes with
# cloud.google.com/gke-spot: "true"; on EKS node groups, with eks.amazonaws.com/capacityType: SPOT.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-bpe
spec:
  entrypoint: ray-bpe train --config /etc/ray-bpe/settings.yaml
  # In this mode KubeRay counts a lost head as a failed job. It answers a failed job with a new
  # cluster, up to `backoffLimit` times, and the run resumes from its checkpoint.
  submissionMode: SidecarMode
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"  # the image's
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head runs the driver and the coordinator, and no shard
      template:
        spec:
          nodeSelector:
            karpenter.sh/capacity-type: on-demand
          containers:
            - name: ray-head
              image: &image registry.example.com/ray-bpe:0.2.0
              # AWS_ACCESS_KEY_ID and the like, and any ${VARIABLE} of the storage options.
              # Pods that have a cloud identity need no such secret.
              envFrom: &storage
                - secretRef:
                    name: ray-bpe-storage
                    optional: true
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - name: settings
                  mountPath: /etc/ray-bpe
                  readOnly: true
          volumes:
            - name: settings
              configMap:
                name: ray-bpe-settings
    workerGroupSpecs:
      # The corpus's size, or `workers`, decides how many pods start: one for each 16 workers.
      - groupName: spot
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            nodeSelector:
              karpenter.sh/capacity-type: spot
            containers:
              - name: ray-worker
                image: *image
                envFrom: *storage
                resources:
                  # Ray takes its CPUs from the limit. The request leaves room on a node of 16 CPUs
                  # and 128 GiB for the kubelet and the daemon sets.
                  requests: {cpu: "14", memory: 112Gi}
                  limits: {cpu: "16", memory: 112Gi}
