"""`Registry` and `Run`: the public calls. Each checks its arguments and passes them down."""
