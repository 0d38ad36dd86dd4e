# A stand-in for Hugging Face, on which every repository holds the tiny model. It answers one request, as inetd would.
read -r _ path _
while read -r header && [ ${#header} -gt 1 ]; do :; done
printf 'HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n'
case $path in
/api/*) printf '[{"type": "file", "path": "%s.gguf", "size": %s, "lfs": {"oid": "%s"}}]' \
    "$(cut -d/ -f5 <<<"$path")" "$(stat -c %s /t/tiny.gguf)" "$(sha256sum /t/tiny.gguf | cut -c-64)" ;;
*) cat /t/tiny.gguf ;;
esac
