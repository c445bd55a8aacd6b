apiVersion: v2
name: tollgate
description: A Tollgate gateway, the one way out for AI agents
version: 0.2.0
appVersion: "0.2.0"
# For the `sleep` before a stop: the image has no shell.
kubeVersion: ">=1.30.0-0"
