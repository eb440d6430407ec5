"""A MkDocs hook that adds each method's README to the site, so that links work there and in the repository."""

import re
from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    """Add `plugins/NAME/README.md` as the page `NAME.md`, unless the manual has a page of that name."""
    for readme_path in Path(config.docs_dir).parent.glob("plugins/*/README.md"):
        page_name = f"{readme_path.parent.name}.md"
        if not files.get_file_from_path(page_name):
            files.append(File.generated(config, page_name, content=readme_path.read_text(encoding="utf-8")))
    return files


def on_page_markdown(markdown, **_):
    """Rewrite the links between the manual and the READMEs, which are all in one directory on the site."""
    markdown = re.sub(r"\.\./plugins/([\w-]+)/README\.md", r"\1.md", markdown)
    return markdown.replace("](../../docs/", "](")
