// Writes a request as a curl line. It names the key's variable, and never holds the key.

const quote = text => `'${text.replaceAll("'", "'\\''")}'`;

export function writeCurl(url, body, needsKey) {
  return [
    `curl -N ${quote(url)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $SPARKSERVE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quote(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
