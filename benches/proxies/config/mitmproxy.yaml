listen_host: 127.0.0.1
listen_port: @PORT@
ssl_verify_upstream_trusted_ca: "@STAGE@/ca.pem"
flow_detail: 0
termlog_verbosity: error
stream_large_bodies: 64k
scripts: [stream.py]
