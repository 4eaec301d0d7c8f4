# For `serve deploy`. To swap networks on every replica, name another file under `weights` and deploy again.
applications:
  - name: clpool
    import_path: ray_serve:application  # ray_serve.py must be on each node's PYTHONPATH
    route_prefix: /
    args:  # the pool's settings, or `connect: ADDRESS` to use a running `clpool serve` without user_config
      max_outstanding: 4096
    deployments:
      - name: Evaluator
        user_config:
          weights: builtin:chess-6x64  # or a file that every node can read
        num_replicas: 2
        # Each node runs one replica on its CPU, which needs an OpenCL runtime such as clpool's `cpu` extra.
        # For one replica on each GPU, remove the next line and set num_gpus to 1.
        max_replicas_per_node: 1
        ray_actor_options: {num_cpus: 1, num_gpus: 0}
        max_ongoing_requests: 256  # Ray's default, 5, leaves the pool little to batch
        max_queued_requests: 1024
