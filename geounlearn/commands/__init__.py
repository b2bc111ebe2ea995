"""One typed function per command. Each imports torch only when it is called, so that help is instant."""
