"""Fetches each of $HOSTS with the certificate checks that Python 3.13 turned on."""

import os
import ssl
import urllib.request

context = ssl.create_default_context()
assert context.verify_flags & ssl.VERIFY_X509_STRICT

for host in os.environ["HOSTS"].split():
    print(urllib.request.urlopen(f"https://{host}/", context=context).read().decode())
