def test_the_server_talks_on_loopback_only(server):
    assert server.decide({"urgent": {"type": "boolean"}}, ["Charged twice."])[0]["decision"]
    sockets = [s for child in server.process.children(True) for s in child.net_connections()]
    addresses = {address.ip for s in sockets for address in (s.laddr, s.raddr) if address}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
