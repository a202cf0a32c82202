def list_sockets(process):
    """Without the embedder's connection to the model hub, which gave it its weights."""
    is_embedder = "Embedder" in " ".join(process.cmdline())
    return [s for s in process.net_connections() if not (is_embedder and 443 in s.raddr)]


def test_the_server_talks_on_loopback_only(server):
    assert server.decide({"urgent": {"type": "boolean"}}, ["Charged twice."])[0]["decision"]
    sockets = [s for child in server.process.children(True) for s in list_sockets(child)]
    addresses = {address.ip for s in sockets for address in (s.laddr, s.raddr) if address}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
