# A CPU head and up to four GPU workers on AWS, for Ray's cluster launcher. It has never been launched: docs/cloud.md.
# Set ImageId, then run `ray up cluster.yaml` in this folder.
cluster_name: forerun
max_workers: 4
idle_timeout_minutes: 10
auth_mode: token

# The launcher makes a security group, ray-autoscaler-forerun, that admits SSH from anywhere and all traffic between
# the nodes. forerun needs the second rule, since its processes listen on ephemeral ports. Add no rule for Ray's ports.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps ranks off the node that runs the router
    node_config:
      InstanceType: m7i.xlarge
      # Ubuntu 24.04 with NVIDIA's driver. The launcher's default image is too old for Python 3.11 and C++20.
      ImageId: &image ami-REPLACE
      BlockDeviceMappings: &disk  # the head downloads the weights too
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}  # forerun reads GPU here to learn that the cluster can add one
    node_config:
      InstanceType: g6.2xlarge  # one L4 of 24 GB
      ImageId: *image
      BlockDeviceMappings: *disk

# Named one by one: the launcher reads every file below a mount, and would read all of .venv.
file_mounts:
  ~/forerun/deployments: deployments
  ~/forerun/engine: engine
  ~/forerun/kernels: kernels
  ~/forerun/constraints.txt: constraints.txt
  ~/forerun/Makefile: Makefile
  ~/forerun/MANIFEST.in: MANIFEST.in
  ~/forerun/pyproject.toml: pyproject.toml
  ~/forerun/README.md: README.md
  ~/forerun/setup.py: setup.py
rsync_exclude: [__pycache__]

# `make install` makes forerun's own environment, with the Ray of constraints.txt. Later commands find it on PATH.
setup_commands:
  # A machine that has just booted may still be updating itself, and holds apt's locks meanwhile.
  - for try in $(seq 30); do sudo apt-get update && break; sleep 10; done
  - sudo apt-get install --yes --option DPkg::Lock::Timeout=600 g++ make python3-dev python3-venv
  - make -C ~/forerun install PYTHON=/usr/bin/python3
  - grep -q forerun/.venv ~/.bashrc || echo 'export PATH=$HOME/forerun/.venv/bin:$PATH' >> ~/.bashrc
head_setup_commands:
  - ~/forerun/.venv/bin/pip install --constraint ~/forerun/constraints.txt boto3

# The variables let a slow client hold back its own request, and keep Serve's proxy from nice 15: docs/cluster.md.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_SERVE_PROXY_USE_GRPC=1 RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0 RAY_worker_niceness=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
