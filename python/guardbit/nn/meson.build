foreach name : [
  '__init__.py',
  '_built_in.py',
  '_function.py',
  '_job.py',
  '_layers.py',
  '_module.py',
  '_optimizer.py',
  '_rule.py',
]
  copies += import('fs').copyfile(
    name,
    install: true,
    install_dir: package_dir / 'nn',
    install_tag: package_tag,
  )
endforeach
