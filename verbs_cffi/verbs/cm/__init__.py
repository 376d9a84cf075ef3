"""Connects QPs by IP address and port with librdmacm. Every wait has a timeout.

with Listener(port=7471) as listener, listener.get_request() as link:   # the server
    link.attach(create_qp(link.device))
    link.accept()

with resolve("node-a", 7471) as link:                                    # the client
    link.attach(create_qp(link.device))
    link.connect()
"""

from verbs_cffi.verbs.cm.identifier import CmTimeout
from verbs_cffi.verbs.cm.link import IncomingLink, Link, Listener, OutgoingLink, resolve
from verbs_cffi.verbs.cm.settings import Settings

__all__ = ["CmTimeout", "IncomingLink", "Link", "Listener", "OutgoingLink", "Settings", "resolve"]
