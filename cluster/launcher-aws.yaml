# A cluster on EC2 for Ray's launcher: an on-demand head, and spot workers that scale up from zero.
# The nodes have only Ray. `ray-bpe submit` brings the rest.
#
# Create two IAM roles for EC2 first, each with an instance profile of its name. Both must read the
# corpus and write the output and the checkpoint: ray-bpe-worker, and ray-bpe-head, which also needs
# AmazonEC2FullAccess. The head starts the workers, so let it pass them their role:
#
#   aws iam put-role-policy --role-name ray-bpe-head --policy-name pass-worker-role \
#       --policy-document file://cluster/aws-head-policy.json
#   ray up cluster/launcher-aws.yaml
#   ray dashboard cluster/launcher-aws.yaml   # forwards port 8265; leave it running
#   ray-bpe submit --address http://127.0.0.1:8265 --config configs/s3-parquet-1tb.yaml
#   ray down cluster/launcher-aws.yaml
cluster_name: ray-bpe
auth_mode: token  # `ray up` gives the nodes this machine's token, and makes one if there is none
max_workers: 16
upscaling_speed: 8.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1  # that of the corpus's bucket
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs the driver and the coordinator, and no shard
    node_config:
      InstanceType: m6i.xlarge
      # The role that Ray would create lacks iam:PassRole, and so could start no worker.
      IamInstanceProfile: {Name: ray-bpe-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150}
  spot:
    # The corpus's size, or `workers`, decides how many nodes start: one for each 16 workers.
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: r6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Name: ray-bpe-worker}

# The job server listens on the head's loopback alone, and is reached through the SSH tunnel.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
