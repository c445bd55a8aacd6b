#!/usr/bin/env bash
# usage: [BEARER=KEY] request METHOD URL [BODY]
#
# Sends one request to the run's proxy and prints the reply's status. It lets a test act as an agent
# with nothing installed but a shell.
request() {
  local proxy=${HTTP_PROXY#http://} host=${2#*://} body=${3-} status
  local login=${proxy%@*} address=${proxy##*@}
  address=${address%/}
  exec 3<>"/dev/tcp/${address%:*}/${address##*:}"
  printf '%s\r\n' >&3 \
    "$1 $2 HTTP/1.1" \
    "Host: ${host%%/*}" \
    "Proxy-Authorization: Basic $(printf %s "$login" | base64 | tr -d '\n')" \
    ${BEARER:+"Authorization: Bearer $BEARER"} \
    "Content-Type: application/json" \
    "Content-Length: ${#body}" \
    "Connection: close" \
    ""
  printf %s "$body" >&3
  read -r _ status _ <&3
  cat <&3 >/dev/null
  echo "$status"
}
