"""What the audits share: tracing a run, replaying it on a peer, and attributing a mismatch."""
